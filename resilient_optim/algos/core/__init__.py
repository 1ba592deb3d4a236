"""The parts that `ResilientOptimizer` is made of."""
