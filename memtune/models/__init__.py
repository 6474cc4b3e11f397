"""The native decoder, the bridge to other models, and their files. Savers are applied from outside, to stages."""
