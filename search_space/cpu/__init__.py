"""The CPU templates. Each one that applies to a task competes for it."""

from tilewright.search_space.cpu.conv_depthwise import Depthwise
from tilewright.search_space.cpu.conv_direct import Direct
from tilewright.search_space.cpu.conv_width import AlongWidth
from tilewright.search_space.cpu.conv_winograd import Winograd
from tilewright.search_space.cpu.dense_dot import Dot
from tilewright.search_space.cpu.dense_tiled import TiledDense
from tilewright.search_space.cpu.int8 import IntegerConv, IntegerDense

TEMPLATES = (Direct, Winograd, Depthwise, AlongWidth, IntegerConv, TiledDense, Dot, IntegerDense)
