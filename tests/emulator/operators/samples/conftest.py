"""References as a user would give them."""

from ci_lib.emulator import reference


@reference("my_ops::scale")
def scale(x, factor):
    return x * factor


@reference("my_ops::double_")
def double(x):
    x.mul_(2)


@reference("npu_iou")
def iou(boxes, others):
    return boxes + others
