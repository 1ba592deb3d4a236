"""An optimizer of your own: a rule and a declaration. Saving and migration come with them."""

from typing import Any, ClassVar

import resilient_optim as ro
from resilient_optim.algos.limits import Limits
from resilient_optim.kernels.ops import Value, sqrt


def rmsprop_rule(
    weight: Value, grad: Value, square_avg: Value, *, lr: float, alpha: float, eps: float
) -> tuple[Value, Value]:
    square_avg = alpha * square_avg + (1 - alpha) * grad * grad
    return weight - lr * grad / (sqrt(square_avg) + eps), square_avg


class RMSprop(ro.ResilientOptimizer):
    rule = staticmethod(rmsprop_rule)
    moments = (2,)
    limits: ClassVar[Limits] = {"lr": "[0, inf)", "alpha": "[0, 1)", "eps": "(0, inf)"}

    def __init__(
        self, params: Any, lr: float = 1e-2, alpha: float = 0.99, eps: float = 1e-8, **common: Any
    ) -> None:
        super().__init__(params, {"lr": lr, "alpha": alpha, "eps": eps}, **common)

    def slots(self, shape: tuple[int, ...], group: dict[str, Any]) -> dict[str, ro.Slot]:
        # An average of the gradient's square. Entries that a model edit adds start at its mean.
        average = ro.Slot(ro.Role.AVERAGE, power=2, decay=group["alpha"], fill=ro.Fill.MEAN)
        return {"square_avg": average}
