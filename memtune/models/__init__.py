"""The stages that the engine sees a model as, and the two kinds of model: the native decoder and the bridge."""
