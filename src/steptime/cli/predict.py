"""steptime predict"""

from typing import Any

from steptime.api import predict as api
from steptime.cli.flags import FabricPaths, Json, ModelName, with_flags
from steptime.cli.output import show
from steptime.cluster.options import ClusterOptions
from steptime.models.reshape import ShapeOptions
from steptime.parallelism.layout import LayoutOptions
from steptime.parallelism.training import TrainingOptions
from steptime.report.predict import draw_prediction

job_flags = with_flags(
    Layout=LayoutOptions, Training=TrainingOptions, Cluster=ClusterOptions, Model_shape=ShapeOptions
)


@job_flags
def predict(
    model: ModelName = None,
    /,
    *,
    fabric: FabricPaths = None,
    stage: int | None = None,
    json: Json = False,
    **options: Any,
) -> int:
    """List a step's collectives, and predict its time and memory.

    Args:
        stage: The pipeline stage whose collectives to list. Default: the busiest.
    """
    return show(api.predict(model, fabric=fabric, stage=stage, **options), draw_prediction, json)
