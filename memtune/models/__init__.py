"""The native decoder and its files. Models hold no memory technique: those are applied from outside, to stages."""
