"""Neural network building blocks: frozen layers, and the trainable modules of each method."""
