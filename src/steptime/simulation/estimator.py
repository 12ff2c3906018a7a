"""One job on one cluster: the time and memory of any layout for it."""

from steptime.cluster.cluster import Calibration, Cluster
from steptime.cluster.fabric import Fabric
from steptime.models.model import Model
from steptime.parallelism.derive import Workload
from steptime.parallelism.layout import Layout
from steptime.parallelism.training import Training
from steptime.simulation.constants import Constants, tuning_for
from steptime.simulation.memory import Memory, StageLoad, stage_loads, worst_memory
from steptime.simulation.simulate import Simulation
from steptime.simulation.timeline import Timeline


class Estimator:
    def __init__(
        self,
        model: Model,
        training: Training,
        cluster: Cluster,
        gpus: int,
        constants: Constants | None = None,
    ) -> None:
        self.model, self.training, self.cluster, self.gpus = model, training, cluster, gpus
        self.workload = Workload(model, training)
        self.fabric = Fabric(cluster, gpus)
        self.tuning = tuning_for(cluster.gpu.chip, training.framework.name, constants)
        self.calibration = cluster.calibration or Calibration()
        self.timeline = Timeline(self.fabric, self.tuning, self.calibration)

    def simulate(self, layout: Layout) -> Simulation:
        return Simulation(self.workload.step(layout), self.timeline)

    def memory(self, layout: Layout) -> Memory:
        loads = stage_loads(
            self.workload.units(layout.slice),
            self.workload.stages(layout.pp, layout.vpp, layout.stage_layers),
            layout.schedule,
            layout.microbatches(self.training.global_batch),
        )
        return self.memory_from(loads, layout)

    def memory_from(self, loads: list[StageLoad], layout: Layout) -> Memory:
        """For callers that try many data-parallel strategies on the same stages."""
        return worst_memory(
            loads, self.training, layout, self.cluster.gpu, self.tuning.cached_share
        )
