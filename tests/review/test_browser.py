import shutil

import pytest

from gaitcli import Gait
from gaitcli.config.schema import ReviewConfig
from gaitcli.review.server import serve_in_background

sync_api = pytest.importorskip("playwright.sync_api", reason="requires Playwright")

NAME = '<img src=x> "שרה"/..'
PASSWORD = "correct horse"
TIMEOUT_MS = 120_000


@pytest.fixture
def page():
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not executable:
        pytest.skip("requires Chromium on PATH")
    sync_api.expect.set_options(timeout=TIMEOUT_MS)
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=["--disable-gpu", "--disable-quic"]
        )
        page = browser.new_page(viewport={"width": 800, "height": 700}, reduced_motion="reduce")
        page.set_default_timeout(TIMEOUT_MS)
        yield page
        browser.close()


def test_user_logs_in_reviews_passes_and_draws_a_zone(page, gait, add_pass, cameras):
    gait.forget("cleo")
    new_ref = add_pass("cleo", age_seconds=2)
    wrong_ref = add_pass("ben", candidate="ada", age_seconds=1)
    ada_ref = add_pass("ada", candidate="ada")
    errors, requested_urls = [], []
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: requested_urls.append(request.url))

    def press_key(key, expected_toast):
        page.keyboard.press(key)
        sync_api.expect(page.locator("#toast")).to_contain_text(expected_toast)

    with serve_in_background(ReviewConfig(port=0, password=PASSWORD), Gait(), cameras) as url:
        page.goto(url)
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.wait_for_selector(".pass.selected")

        press_key("d", "Dismissed")
        assert gait.events.get_event(ada_ref).status == "dismissed"
        press_key("u", "Undone")
        page.keyboard.press("k")
        press_key("y", "Confirmed as")
        assert gait.events.get_event(ada_ref).status == "confirmed"

        page.locator(f"[data-ref='{wrong_ref}']").get_by_role("button", name="Someone").click()
        page.keyboard.press("1")
        sync_api.expect(page.locator("#question")).to_contain_text("ben")
        page.keyboard.press("Escape")
        page.wait_for_selector("body[aria-busy=false]")
        assert gait.events.get_event(wrong_ref).id != "ada"

        page.locator(f"[data-ref='{new_ref}']").get_by_role("button", name="New person").click()
        page.get_by_label("Name", exact=True).fill(NAME)
        page.get_by_label("Consent note").fill("agreed today")
        page.get_by_role("button", name="Enrol", exact=True).click()
        sync_api.expect(page.locator("#toast")).to_contain_text(NAME)
        assert gait.events.get_event(new_ref).id == NAME

        page.goto(f"{url}timeline?who=ada")
        page.get_by_role("button", name="Correct").click()
        page.get_by_label("Also enrol").check()
        page.get_by_role("button", name="ben").click()
        page.wait_for_selector("#toast:visible")
        page.goto(f"{url}person?name=ben")
        page.get_by_role("button", name="Move walk 2").click()
        page.get_by_role("button", name="ada").click()
        page.wait_for_selector("#toast:visible")
        assert [walk.ref for walk in gait.list_walks("ada")] == [None, ada_ref]
        page.get_by_role("button", name="Delete walk 1").click()
        page.locator("#proceed").click()
        page.get_by_role("link", name=NAME).click()
        page.get_by_role("button", name="Forget").click()
        page.locator("#proceed").click()
        page.wait_for_url(f"{url}people")
        assert [person.id for person in gait.people()] == ["ada"]

        page.goto(f"{url}cameras")
        page.get_by_role("button", name="Add a zone").click()
        frame = page.locator(".frame").bounding_box()
        expected_points = [(0.2, 0.3), (0.8, 0.3), (0.5, 0.9)]
        for x, y in expected_points:
            page.locator(".frame svg").click(position={"x": x * frame["width"], "y": y * frame["height"]})
        target = {"x": 0.1 * frame["width"], "y": 0.5 * frame["height"]}
        page.locator(".corner").first.drag_to(page.locator(".frame svg"), target_position=target, force=True)
        expected_points[0] = (0.1, 0.5)
        page.get_by_role("button", name="Save").click()
        sync_api.expect(page.locator("#toast")).to_contain_text("saved")
        assert cameras.zones == {"zone-1": [pytest.approx(point, abs=0.01) for point in expected_points]}

    assert errors == []
    assert all(requested.startswith(url) for requested in requested_urls)
