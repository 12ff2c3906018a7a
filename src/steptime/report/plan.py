"""Drawing a plan."""

from steptime.api.plan import Plan
from steptime.core.units import format_memory, format_time, plural
from steptime.planning.compare import describe
from steptime.report.page import Page
from steptime.report.predict import draw_job, speed


def draw_plan(page: Page, plan: Plan) -> None:
    if plan.closest:
        page.line(f"Nothing fits, of {plural(plan.considered, 'legal layout')}", "bold red")
        draw_job(page, plan)
        page.findings(plan.findings)
        page.heading("To see where the memory goes")
        page.command(plan.closest.command)
        page.notes("Basis", plan.assumptions)
        return

    best = plan.layouts[0]
    page.line(f"Best: {describe(best.layout)}", "bold")
    page.line(speed(best.step_time_s, best.step_time_range_s, best.tokens_per_s, best.mfu), "bold")
    draw_job(page, plan)
    page.heading(f"The top {len(plan.layouts)} of {plural(plan.considered, 'legal layout')}")
    page.table(
        "rrrrw",
        [
            row
            for place, each in enumerate(plan.layouts, 1)
            for row in (
                (
                    str(place),
                    format_time(each.step_time_s),
                    f"{each.mfu:.1%}",
                    format_memory(each.peak_memory_bytes),
                    describe(each.layout),
                ),
                ("", "", "", "(tight)" * each.tight, f"limited by {each.limited_by}"),
            )
        ],
        ("#", "step", "MFU", "memory", "layout"),
    )
    if plan.reason:
        page.heading("Why 1 beats 2")
        page.line(plan.reason, indent=2)
    page.findings(plan.findings)
    page.heading("To see its collectives, time and memory")
    page.command(best.command)
    page.notes("Basis", plan.assumptions)
