"""Drawing the built-in models and GPUs."""

from steptime.api.presets import Presets
from steptime.cluster.gpus import LINK_NAMES
from steptime.core.units import format_count
from steptime.report.page import Page


def draw_presets(page: Page, presets: Presets) -> None:
    page.line("Models", "bold")
    page.table(
        "llrr",
        [
            (m.name, m.family, format_count(m.parameters), format_count(m.active_parameters))
            for m in presets.models
        ],
        ("name", "family", "parameters", "active"),
    )
    page.heading("GPUs, with their usual nodes")
    page.table(
        "lrrlrr",
        [
            (
                gpu.name,
                f"{gpu.bf16_peak_tflops:,.0f}",
                f"{gpu.hbm_gb:.0f} GB",
                f"{LINK_NAMES[gpu.link]} {gpu.intranode_gb_s:.0f} GB/s",
                f"{gpu.gpus_per_node}" + (f" of {gpu.nvlink_domain}" if gpu.nvlink_domain else ""),
                f"{gpu.nics_per_node} x {gpu.internode_gbit_per_node / gpu.nics_per_node:.0f}",
            )
            for gpu in presets.gpus
        ],
        ("name", "TFLOP/s", "memory", "link", "GPUs", "NIC Gbit/s"),
    )
