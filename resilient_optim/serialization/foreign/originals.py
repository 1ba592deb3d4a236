from .saved import Saved


def recognise(saved: Saved, live: object) -> bool:
    return False
