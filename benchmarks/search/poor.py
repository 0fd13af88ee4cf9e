"""The real templates with deliberately poor fallbacks, so that the search has to do the work."""

from tilewright.search_space import cpu


class Poor:
    """Every knob has its first value: a tile of one sum, no unrolling, no prefetch, one thread."""

    def estimated_efficiency(self):
        return 1

    def fallback(self):
        config = {knob: values[0] for knob, values in self.knobs().items()}
        if "tile_width" in config:  # a tile of one output is refused
            side = "tile_width" if len(self.knobs()["tile_width"]) > 1 else "tile_height"
            config[side] = 2
        return config


class Direct(Poor, cpu.Direct):
    pass


class Winograd(Poor, cpu.Winograd):
    pass


class TiledDense(Poor, cpu.TiledDense):
    pass


TEMPLATES = (Direct, Winograd, TiledDense)
