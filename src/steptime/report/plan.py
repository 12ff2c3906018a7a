"""Drawing a plan."""

from steptime.api.plan import Plan
from steptime.core.units import format_memory, format_time, plural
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
    page.line(f"Best: {best.description}", "bold")
    page.line(speed(best.step_time_s, best.step_time_range_s, best.tokens_per_s, best.mfu), "bold")
    draw_job(page, plan)
    if plan.roomy:
        slower = plan.roomy.step_time_s / best.step_time_s - 1
        page.heading(f"It is tight on memory. The best with room to spare is {slower:.1%} slower:")
        page.line(plan.roomy.description, indent=2)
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
                    format_memory(each.needed_memory_bytes),
                    each.description,
                ),
                ("", "", "", "(tight)" * each.tight, f"limited by {each.limited_by}"),
            )
        ],
        ("#", "step", "MFU", "needs", "layout"),
    )
    if plan.reason:
        page.heading("Why 1 beats 2")
        page.line(plan.reason, indent=2)
    page.findings(plan.findings)
    page.heading("To see its collectives, time and memory")
    page.command(best.command)
    if plan.roomy:
        page.heading("And those of the layout with room to spare")
        page.command(plan.roomy.command)
    page.notes("Basis", plan.assumptions)
