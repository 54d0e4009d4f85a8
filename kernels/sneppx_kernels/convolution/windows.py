"""Where a convolution's windows lie along one axis of an image."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Window:
    """Tap `i` of window `y` reads pixel `y * stride + i * dilation - pad`, or zero outside the image."""

    size: int  # Pixels in the image.
    count: int  # Windows.
    taps: int
    stride: int
    dilation: int
    pad: int

    @classmethod
    def fitting(cls, size: int, taps: int, stride: int, dilation: int, pad: int) -> "Window":
        """As many windows as fit with `pad` zeros on either side."""
        return cls.padded(size, taps, stride, dilation, (pad, pad))

    @classmethod
    def padded(cls, size: int, taps: int, stride: int, dilation: int, padding: tuple[int, int]) -> "Window":
        """As many windows as fit with so many zeros before and after the image."""
        before, after = padding
        count = max((before + size + after - dilation * (taps - 1) - 1) // stride + 1, 0)
        return cls(*map(int, (size, count, taps, stride, dilation, before)))

    @classmethod
    def tiling(cls, count: int, taps: int) -> "Window":
        """So many windows side by side, which cover the image once."""
        return cls.fitting(count * taps, taps, stride=taps, dilation=1, pad=0)

    @property
    def span(self) -> int:
        """Pixels from the first window's start to the last one's, inclusive."""
        return (self.count - 1) * self.stride + 1

    @property
    def padding(self) -> tuple[int, int]:
        """The zeros before and after the image. The second is negative if the last pixels go unread."""
        return self.pad, self.pixels_under(self.count) - self.pad - self.size

    def pixels_under(self, windows: int) -> int:
        """From the first tap to the last of so many neighbouring windows, with the padding."""
        return (windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def read(self, x: Array, axis: int, fill: float = 0) -> list[Array]:
        """For each tap, what it reads in every window along one axis of `x`, with `fill` for the padding."""
        padding = [(*self.padding, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        x = jax.lax.pad(x, jnp.asarray(fill, x.dtype), padding)
        starts = range(0, self.taps * self.dilation, self.dilation)
        return [jax.lax.slice_in_dim(x, start, start + self.span, self.stride, axis) for start in starts]


Windows = tuple[Window, Window]
