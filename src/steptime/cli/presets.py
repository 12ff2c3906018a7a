"""steptime presets"""

from steptime.api import presets as api
from steptime.cli.flags import Json
from steptime.cli.output import show
from steptime.report.presets import draw_presets


def presets(*, json: Json = False) -> int:
    """List the built-in models and GPUs."""
    return show(api.presets(), draw_presets, json)
