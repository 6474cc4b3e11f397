"""Weight formats. Each one owns how a linear layer's weight is stored, and its matmuls in both passes."""
