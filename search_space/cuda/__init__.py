"""The GPU templates. Each one that applies to a task competes for it."""

from tilewright.search_space.cuda.depthwise import GpuDepthwise
from tilewright.search_space.cuda.split import SplitConv, SplitDense
from tilewright.search_space.cuda.tiled import GpuTiledConv, GpuTiledDense

TEMPLATES = (GpuTiledConv, SplitConv, GpuDepthwise, GpuTiledDense, SplitDense)
