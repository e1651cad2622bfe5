"""Getting around, and the notice that a page is no longer current, on a real daemon."""

import shlex
import subprocess
from types import SimpleNamespace
from urllib.parse import urljoin

import pytest
from aiohttp.test_utils import TestClient, TestServer
from playwright.sync_api import expect

from agent.collect.runner.health import Health
from exporters.views.links import GrafanaSettings
from exporters.views.usage.request import ReportSettings
from exporters.web.app import Site
from exporters.web.settings import WebSettings
from tests.support.browser import browser_page
from tests.support.daemon import TRAINTRACE, cerebras_source
from tests.support.pages import refresh
from tests.support.stories import running_job
from tests.support.waiting import PATIENCE_SECONDS, wait_for

expect.set_options(timeout=1000 * PATIENCE_SECONDS)


def test_filters_survive_paging_going_back_and_a_prefix(daemon, cluster):
    with cluster.at_once():
        jobs = [running_job(cluster, cluster.new_run("r", user=user)) for user in "aaaab"]
    daemon.start(cerebras_source(cluster), external_url="https://proxy.example.test/ml/tt")
    daemon.wait_for_state(jobs[-1].id, "running")
    home = f"{daemon.url.rstrip('/')}/ml/tt/"

    with browser_page(expected_errors="404") as page:
        page.goto(f"{home[:-1]}?id_prefix=wsjob&limit=2")
        assert page.url == f"{home}?id_prefix=wsjob&limit=2"
        page.get_by_role("link", name="Next").click()
        page.wait_for_url(f"{home}?id_prefix=wsjob&limit=2&offset=2#jobs")
        json_link = page.get_by_role("link", name="JSON").get_attribute("href")
        assert json_link == "./api/v1/jobs?id_prefix=wsjob&limit=2&offset=2"

        users = page.locator("select[name=user]")
        users.select_option("b")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator("tbody tr")).to_have_count(1)
        assert "id_prefix=wsjob" in page.url
        page.go_back()
        expect(page.locator("tbody tr")).to_have_count(2)
        assert users.input_value() == ""

        users.select_option("a")
        daemon.wait_for_state(running_job(cluster, cluster.new_run("r", user="c")).id, "running")
        refresh(page)
        expect(users.locator("option")).to_have_text(["Any user", "a", "b", "c"])
        assert users.input_value() == "a"

        page.goto(f"{home}?id_prefix=none&user=b")
        page.get_by_role("link", name="Remove this filter").click()
        page.wait_for_url(f"{home}?user=b#jobs")

        page.goto(f"{home}?user=a&limit=3&offset=50")
        assert "past the end of the list, which has 4 jobs" in page.locator("#listing").inner_text()
        page.get_by_role("link", name="Go to the last page").click()
        expect(page.locator(".paging")).to_contain_text("4\N{EN DASH}4 of 4")

        page.goto(f"{home}jobs/cerebras/{jobs[0].id}/?x=1")
        assert page.url == f"{home}jobs/cerebras/{jobs[0].id}?x=1"
        for path in ("nowhere", "jobs/", "a/b/c/d", "jobs/cerebras/absent", "jobs/cerebras/a/b"):
            assert page.goto(home + path).status == 404
            link = page.get_by_role("link", name="All jobs").get_attribute("href")
            assert urljoin(page.url, link) == home
    assert b'"error"' in daemon.get("/api/v1/nothing").body


def test_a_page_that_is_not_current_says_so_in_view(daemon, cluster, tmp_path):
    with cluster.at_once():
        jobs = [running_job(cluster) for _ in range(30)]
    logins = tmp_path / "logins"
    logins.write_text("ann:old\n")
    daemon.start(cerebras_source(cluster), web={"basic_auth_file": logins})
    login = {"Authorization": "Basic YW5uOm9sZA=="}
    wait_for(lambda: jobs[-1].id.encode() in daemon.get("/", login).body, "the jobs")

    with browser_page(
        expected_errors="401|ERR_CONNECTION",
        viewport={"width": 360, "height": 600},
        http_credentials={"username": "ann", "password": "old"},
    ) as page:

        def notice_after_refresh(words):
            refresh(page)
            expect(page.locator("#offline")).to_contain_text(words)
            expect(page.locator("#offline")).to_contain_text("seconds old")
            expect(page.locator("#offline")).to_be_in_viewport(ratio=1)

        page.goto(f"{daemon.url}?state=running#jobs")
        page.locator("tbody code").nth(20).select_text()
        page.evaluate("scrollTo(0, 1000)")
        notice_after_refresh("Paused while text is selected")
        page.evaluate("getSelection().removeAllRanges()")
        refresh(page)
        expect(page.locator("#offline")).to_be_hidden()

        logins.write_text("ann:new\n")
        daemon.reload()
        wait_for(lambda: daemon.get("/", login).status == 401, "the new password")
        notice_after_refresh("Your credentials were refused")
        daemon.stop()
        notice_after_refresh("The daemon is not answering")


def test_a_page_that_back_restores_knows_its_age(daemon, cluster):
    job = running_job(cluster)
    daemon.start(cerebras_source(cluster))
    daemon.wait_for_state(job.id, "running")

    with browser_page(expected_errors="ERR_", viewport={"width": 360, "height": 600}) as page:
        page.goto(daemon.url)
        page.get_by_role("link", name="Runbook").click()
        page.wait_for_url("**/runbook")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.locator("a[href*='.md']").count() == 0
        daemon.stop()
        page.add_init_script("{const now = Date.now; Date.now = () => now() + 3 * 3600e3}")
        # Until such a page has loaded, Chromium prefers its cache for whatever the page fetches.
        page.add_init_script(
            "addEventListener('DOMContentLoaded',"
            " () => document.dispatchEvent(new Event('visibilitychange')))"
        )
        page.go_back()
        expect(page.locator("#offline")).to_contain_text("is 3 hours old")


def test_the_empty_pages_command_works_as_typed(daemon, tmp_path):
    (tmp_path / "my runs").mkdir()
    daemon.start_with_flags("--watch", "../my runs")

    with browser_page() as page:
        page.goto(daemon.url)
        program, *arguments = shlex.split(page.locator("#check").inner_text())

    environment = {"HOME": str(tmp_path)}
    done = subprocess.run(
        [*TRAINTRACE, *arguments], capture_output=True, text=True, env=environment, check=False
    )
    assert (program, done.returncode) == ("traintrace", 0), done.stdout + done.stderr
    assert str(tmp_path / "my runs") in done.stdout
    assert {"--listen", "--state-dir"} < set(arguments)


@pytest.mark.parametrize(("path", "home"), [("/", "./"), ("/jobs/cerebras/j", "../../")])
async def test_while_the_state_loads_a_page_says_so_and_keeps_trying(path, home):
    loading, health = SimpleNamespace(ready=False), Health()
    site = Site(loading, health, None, None, WebSettings(), GrafanaSettings(), [], ReportSettings())

    async with TestClient(TestServer(site.app(), host="127.0.0.1")) as client:
        page, api = await client.get(path), await client.get("/api/v1/status")

        assert (page.status, page.content_type, api.status) == (503, "text/html", 503)
        assert f'src="{home}static/refresh.js"' in await page.text()
        assert f'<a href="{home}">All jobs</a>' in await page.text()
        assert await api.json() == {"error": "loading the state"}
        health.report_part("state", "cannot write the state: disk full")
        assert "cannot write the state: disk full" in await (await client.get(path)).text()
