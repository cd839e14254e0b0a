"""The links that `pgmech ui` prints, in headless Chromium."""

import re

import pytest
from browser import chromium_page
from common import RETREATING, mlflow_runs
from playwright.sync_api import expect
from processes import ui_links, wait_for

import pgmech

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("drawn")]


def is_shown(run):
    return "pgmech.unshown" not in run.data.tags


def test_the_links_open_on_replicas_events_and_curves(trained_store):
    events = pgmech.events("small", sort="depth", descending=True, store=trained_store).events
    expect.set_options(timeout=60_000)
    with ui_links(trained_store, "--port", 0) as (_, ui), chromium_page() as page:
        page.add_init_script("localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = 'true'")

        def visit(title):
            page.goto("about:blank")
            page.goto(ui["links"][title])

        def column(key):
            return page.locator(f'.ag-cell[col-id$="{key}`"]')

        visit("table of replicas")
        expect(page.get_by_text("8 matching runs")).to_be_visible()
        expect(column("endpoint_class")).to_have_count(8)
        assert sorted(column("endpoint_class").all_inner_texts()) == sorted(
            pgmech.runs(store=trained_store)["endpoint_class"]
        )

        visit("table of retreats")
        expect(column("depth")).to_have_count(len(events))
        shown = page.locator('.ag-row:has(.ag-cell[col-id$="depth`"])').all()
        depths = {
            int(row.get_attribute("row-index")): float(row.locator('[col-id$="depth`"]').inner_text())
            for row in shown
        }
        assert [depths[i] for i in range(len(events))] == pytest.approx(events["depth"].tolist(), abs=1e-3)

        page.get_by_role("link", name=events["event"][0]).click()
        expect(page.get_by_role("link", name="this replica")).to_have_attribute(
            "href", re.compile(events["run_id"][0])
        )

        visit("retreats overlaid")
        chart = page.locator(".js-plotly-plot").first
        expect(chart.locator(".scatterlayer .trace")).to_have_count(2 * len(events))  # Raw and smoothed.
        for steps, values in chart.evaluate("chart => chart.data.map(line => [line.x, line.y])"):
            assert min(steps) < 0
            assert values[steps.index(0)] < 0.5 <= values[steps.index(-1)]


def test_each_link_opens_the_page_that_it_names(trained_store):
    where = {"store": trained_store}
    listed = pgmech.events("small", **where).events
    event, name = listed.iloc[0], "<b>a*b*</b> [x](y) _z_"
    probed = pgmech.probe("gradient", event, "retreat", inputs="all", **where)
    zoomed = pgmech.zoom(event, before=1, after=1, **where)
    pgmech.ensemble([event["seed"]], name=name, jobs=1, **RETREATING, **where)
    replica = pgmech.show(event, **where).name
    expect.set_options(timeout=60_000)
    with ui_links(trained_store, "--port", 0) as (_, ui), chromium_page(1400) as page:
        wait_for(lambda: all(map(is_shown, mlflow_runs(trained_store, "replicas")[1])))  # `ui` draws them.
        page.context.add_init_script("localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = 'true'")

        def follow(page, words, title=None):
            """Click a link of a description, which opens a new tab."""
            link = page.get_by_role("link", name=words, exact=True).last
            expect(link).to_be_attached()
            if page.get_by_text("Show more").count():
                page.get_by_text("Show more").click()
            with page.context.expect_page() as opened:
                link.click()
            if title:
                expect(opened.value.get_by_role("heading", name=title, exact=True)).to_be_visible()
            return opened.value

        def expect_pictures(page, source, count=1):
            loaded = f"[...document.querySelectorAll('img{source}')].filter(one => one.naturalWidth > 200)"
            page.wait_for_function(f"{loaded}.length >= {count}", timeout=60_000)
            return page.evaluate(f"{loaded}.map(one => one.getBoundingClientRect().top)")

        page.goto(ui["links"]["ensembles"])
        page.get_by_role("link", name="small", exact=True).click(timeout=60_000)
        expect(page.get_by_text(re.compile(r"^8 replicas: never \d+% \[")).first).to_be_visible()
        expect_pictures(page, '[src*="classes.png"]')
        follow(page, "classes", "classes small").close()
        expect(follow(page, "table of replicas").get_by_text("8 matching runs")).to_be_visible()
        tops = expect_pictures(follow(page, "retreats' heatmaps"), "", min(len(listed), 10))
        assert max(map(tops.count, tops)) >= 3

        table = follow(page, "table of retreats")
        expect(table.locator('.ag-cell[col-id$="depth`"]')).to_have_count(len(listed))
        table.get_by_role("link", name=event["event"], exact=True).click()
        expect(follow(table, "its heatmap").get_by_text("/artifacts/heatmap.png")).to_be_visible()
        figure = follow(table, "gradient.inputs-all at retreat", replica)
        expect(
            figure.get_by_text(f"gradient.inputs-all/epoch-{probed.readings[0].epoch:04}.png").first
        ).to_be_visible()
        zoom = follow(table, "zoom", f"zoom {event['event']}")
        expect(zoom.get_by_text(zoomed.report.findings[0])).to_be_visible()
        own = follow(follow(zoom, event["event"], event["event"]), "this replica", replica)
        follow(own, f"retreat 1 at epoch {event['retreat_epoch']}", event["event"])
        odd = follow(own, name, name)
        expect(follow(odd, "table of replicas").get_by_text("1 matching run")).to_be_visible()
        for other in page.context.pages[1:]:
            other.close()

        page.goto("about:blank")
        page.goto(ui["links"]["retreats by probe"])
        expect(page.get_by_text(f"{len(listed)} matching runs")).to_be_visible()
        client, _ = mlflow_runs(trained_store, "events")
        client.delete_run(event["run_id"])
        left = (listed["run_id"] != event["run_id"]).sum()
        wait_for(lambda: len(mlflow_runs(trained_store, "events")[1]) == left)
