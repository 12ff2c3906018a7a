"""steptime plan"""

from typing import Any

from steptime.api import plan as api
from steptime.cli.flags import FabricPaths, Json, ModelName
from steptime.cli.output import progress, show
from steptime.cli.predict import job_flags
from steptime.report.plan import draw_plan


@job_flags
def plan(
    model: ModelName = None,
    /,
    *,
    fabric: FabricPaths = None,
    top: int = 5,
    json: Json = False,
    **options: Any,
) -> int:
    """Find the fastest layouts that fit.

    Any layout flag that is given is held fixed.

    Args:
        top: Layouts to show.
    """
    with progress("Searching {:,} layouts, {:,} priced in full") as report:
        result = api.plan(model, fabric=fabric, top=top, progress=report, **options)
    return show(result, draw_plan, json)
