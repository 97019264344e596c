"""The blank figure that all others start from, and its legend."""

import io

from matplotlib.figure import Figure


class _ShownFigure(Figure):
    # A notebook draws a plain Figure only after pyplot has been used.
    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def new_figure(width: float, height: float) -> Figure:
    """A figure of this size in inches, with a constrained layout. It needs no screen, and no closing."""
    return _ShownFigure(figsize=(width, height), layout="constrained")


def with_legend(figure: Figure, columns: int = 4) -> Figure:
    """The figure, with one legend below it for the labels of all its axes."""
    entries = {
        name: mark for it in figure.axes for mark, name in zip(*it.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns, frameon=False)
    return figure
