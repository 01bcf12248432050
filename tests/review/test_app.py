import io
import tomllib
from contextlib import closing
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from gaitcli import Gait
from gaitcli.api.status import SourceStatus, StatusFile
from gaitcli.review import pages
from gaitcli.review.app import create_app

NAMES_WITH_SPECIAL_CHARACTERS = [
    "<img src=x onerror=alert(1)>",
    '"O\'Neil" {{ 7*7 }} &amp;',
    "../a/b?c=%2F#d\\",
    "\u202eשרה",
]
SQUARE = [[0.1, 0.1], [0.9, 0.1], [0.9, 0.9], [0.1, 0.9]]


class Page(HTMLParser):
    """The elements, as dictionaries of their attributes and `tag`, and the text of the page at `url`."""

    def __init__(self, client, url, **parameters):
        super().__init__()
        response = client.get(url, query_string=parameters or None)
        assert response.status_code == 200, response.text
        self.elements, self.text = [], ""
        self.feed(response.text)

    def handle_starttag(self, tag, attrs):
        self.elements.append(dict(attrs, tag=tag))

    def handle_data(self, data):
        self.text += data

    def list_values(self, attribute):
        return [element[attribute] for element in self.elements if attribute in element]


def post_action(client, action, expected_status=200, **body):
    response = client.post(f"/api/{action}", json=body)
    assert response.status_code == expected_status, response.text
    return response.json


def undo_action(client, result):
    post_action(client, result["undo"]["action"], **result["undo"]["body"])


def get_walk_body(client, name):
    """Return the arguments that identify the first walk on the page of `name`."""
    item = next(element for element in Page(client, "/person", name=name).elements if "data-walk" in element)
    return {"name": name, "walk": int(item["data-walk"]), "version": item["data-version"]}


@pytest.mark.parametrize(
    ("url", "expected_text"),
    [
        ("/", "Nobody is enrolled yet"),
        ("/timeline", "No passes yet"),
        ("/timeline?source=door", "No pass matches"),
        ("/people", "Nobody is enrolled"),
        ("/cameras", "No camera"),
    ],
)
def test_empty_installation_explains_each_page(url, expected_text):
    assert expected_text in Page(create_app(Gait()).test_client(), url).text


def test_confirm_enrols_the_walk_and_undo_removes_it(client, gait, add_pass):
    ref = add_pass("ada", candidate="ada")
    assert "Is this ada?" in Page(client, "/").text
    result = post_action(client, "confirm", ref=ref, name="ada")
    assert (len(gait.list_walks("ada")), result["warnings"]) == (2, [])
    assert client.get("/api/queue").json == {"pending_count": 0, "latest_ref": None}
    assert "Nothing is left" in Page(client, "/", ref=ref).text
    undo_action(client, result)
    assert len(gait.list_walks("ada")) == 1
    assert Page(client, "/", ref=ref).list_values("data-ref") == [ref]


def test_another_persons_walk_requires_force_and_is_listed_first_as_an_outlier(client, gait, add_pass):
    post_action(client, "confirm", ref=add_pass("ada"), name="ada")
    ref = add_pass("ben", candidate="ada")
    result = post_action(client, "confirm", 409, ref=ref, name="ada")
    assert result["can_force"] and "ben" in result["error"] and len(gait.list_walks("ada")) == 2

    assert "unlike" in post_action(client, "confirm", ref=ref, name="ada", force=True)["warnings"][0]
    page = Page(client, "/person", name="ada")
    assert page.list_values("data-walk")[0] == "3"
    assert page.list_values("class").count("card tile outlier") == 1

    body = get_walk_body(client, "ada")
    result = post_action(client, "move", **body, to="ben")
    assert len(gait.list_walks("ben")) == 2
    post_action(client, "delete-walk", 409, **body)
    undo_action(client, result)
    post_action(client, "delete-walk", **body)
    assert [walk.number for walk in gait.list_walks("ada")] == [1, 2]


def test_new_person_who_matches_an_enrolled_one_gets_a_warning(client, add_pass):
    result = post_action(client, "confirm", ref=add_pass("ben"), name="dora", consent="agreed")
    assert "'ben'" in result["warnings"][0]


def test_new_person_requires_a_consent_note_and_an_unused_name(client, gait, add_pass):
    gait.forget("cleo")
    ref = add_pass("cleo")
    post_action(client, "confirm", 400, ref=ref, name="cleo")
    post_action(client, "confirm", 400, ref=ref, name="cleo", consent=" ")
    post_action(client, "confirm", 400, ref=ref, name="ada", consent="agreed")
    assert "'ada'" in post_action(client, "confirm", 400, ref=ref, name="Ada", consent="agreed")["error"]
    result = post_action(client, "confirm", ref=ref, name="cleo", consent="agreed", expires="2999-01-01")
    assert (gait.people()[-1].consent, gait.people()[-1].expires) == ("agreed", "2999-01-01")
    undo_action(client, result)
    assert not gait.is_enrolled("cleo")


def test_dismiss_hides_the_images_until_it_is_undone(client, add_pass):
    ref = add_pass("ada")
    urls = [f"/images/thumbnail?ref={ref}", f"/images/event-walk?ref={ref}"]
    result = post_action(client, "dismiss", ref=ref)
    assert [client.get(url).status_code for url in urls] == [404, 404]
    undo_action(client, result)
    assert [client.get(url).status_code for url in urls] == [200, 200]


def test_timeline_filters_paginates_and_corrects(client, gait, add_pass, monkeypatch):
    old = add_pass("ada", name="ada", age_seconds=3 * 86_400)
    wrong = add_pass("ben", name="ada", source="yard", age_seconds=1)
    latest = add_pass("cleo")

    def list_refs(**filters):
        return Page(client, "/timeline", **filters).list_values("data-ref")

    assert list_refs(who="", source="", day="") == [latest, wrong, old]
    assert list_refs(who="ada") == [wrong, old]
    assert list_refs(source="yard") == [wrong]
    assert list_refs(day=gait.events.get_event(old).time[:10]) == [old]

    monkeypatch.setattr(pages, "TIMELINE_PAGE_SIZE", 1)
    (older_url,) = (
        url for url in Page(client, "/timeline", source="door").list_values("href") if "before" in url
    )
    assert Page(client, f"/timeline{older_url}").list_values("data-ref") == [old]

    result = post_action(client, "relabel", ref=wrong, name="ben")
    assert (list_refs(who="ben"), len(gait.list_walks("ben"))) == ([wrong], 1)
    undo_action(client, result)
    assert list_refs(who="ben") == []


def test_undo_restores_the_previous_review(client, gait, add_pass):
    ref = add_pass("ada", name="ben")
    post_action(client, "relabel", ref=ref, name="cleo")
    undo_action(client, post_action(client, "confirm", ref=ref, name="ada"))
    assert (gait.events.get_event(ref).id, len(gait.list_walks("ada"))) == ("cleo", 1)
    post_action(client, "confirm", ref=ref, name="ada")
    post_action(client, "dismiss", 409, ref=ref)
    undo_action(client, post_action(client, "relabel", ref=ref, name=None))
    assert (gait.events.get_event(ref).id, len(gait.list_walks("ada"))) == ("ada", 2)


def test_erasing_a_person_leads_to_the_people_page(client, gait):
    assert post_action(client, "forget", name="ada")["location"] == "/people"
    post_action(client, "move", 400, **get_walk_body(client, "ben"), to="ada")
    assert post_action(client, "delete-walk", **get_walk_body(client, "ben"))["location"] == "/people"
    assert [person.id for person in gait.people()] == ["cleo"]


@pytest.mark.parametrize("name", NAMES_WITH_SPECIAL_CHARACTERS)
def test_names_stay_text_and_their_links_work(client, gait, add_pass, name):
    gait.rename("ada", name)
    add_pass("ada", name=name, source=name)
    add_pass("ada", candidate=name, source=name)
    person_url = next(
        url
        for url in Page(client, "/people").list_values("href")
        if "name=" in url and "=ben" not in url and "=cleo" not in url
    )
    for url in ("/", "/timeline", "/people", person_url):
        page = Page(client, url)
        assert name in page.text and not page.list_values("onerror")
        for image_url in page.list_values("src"):
            with client.get(image_url) as response:
                assert response.status_code == 200
    assert Page(client, "/").list_values("data-name")[0] == name


def test_silhouette_is_the_stored_walk_animated_and_cacheable(client, add_pass, retained_tracks):
    url = f"/images/event-walk?ref={add_pass('ada')}"
    response = client.get(url)
    assert response.cache_control.private and response.cache_control.max_age
    image = Image.open(io.BytesIO(response.data))
    assert image.n_frames > 25 and image.info["duration"] == 40
    silhouettes = max(retained_tracks["ada"].track.walks, key=len).silhouettes
    assert (silhouettes == np.asarray(image)).all(axis=(1, 2)).any()
    assert Image.open(io.BytesIO(client.get(f"{url}&still=1").data)).n_frames == 1


def test_frame_is_downscaled_and_only_valid_zones_are_saved(client, cameras):
    response = client.get("/images/frame?source=door")
    assert Image.open(io.BytesIO(response.data)).size == (960, 540) and response.cache_control.no_store
    zone = {"name": "path", "points": SQUARE}
    for zones in ([zone, zone], [zone | {"points": SQUARE[:2]}], [zone | {"points": [*SQUARE, [2, 0]]}]):
        post_action(client, "zones", 400, source="door", zones=zones)
    assert not cameras.config_path.exists()
    post_action(client, "zones", source="door", zones=[zone])
    assert tomllib.loads(cameras.config_path.read_text())["sources"]["door"]["zones"] == {"path": SQUARE}


def test_separate_server_shows_the_sources_of_a_running_watch():
    client = create_app(Gait()).test_client()
    with closing(StatusFile("http://127.0.0.1:8765/")) as status_file:
        status_file.write([SourceStatus(name="yard", state="lost", reason="no route", frame_count=9)], {})
        page = Page(client, "/cameras")
    assert "no route" in page.text and "http://127.0.0.1:8765/cameras" in page.list_values("href")
    assert not page.list_values("data-frame-url")
    post_action(client, "zones", 400, source="yard", zones=[])


@pytest.mark.parametrize(
    "url",
    [
        "/?ref=missing",
        "/?before=x",
        "/timeline?day=9999-12-31",
        "/timeline?day=0001-01-01",
        "/timeline?day=soon",
        "/timeline?who=nobody",
        "/person",
        "/person?name=%00",
        "/images/thumbnail?ref=%ff",
        "/images/enrolled-walk?name=ada&number=99999999999999999999",
        "/images/person-walk?name=ada&ref=missing",
        "/images/frame?source=missing",
    ],
)
def test_invalid_url_is_a_client_error(client, url):
    assert client.get(url).status_code in (400, 404)


@pytest.mark.parametrize(
    "body", ["", "[]", '{"ref": 1}', '{"ref": "x", "name": "ada"}', '{"ref": "\\ud800", "name": "ada"}']
)
def test_invalid_body_is_a_client_error(client, body):
    response = client.post("/api/confirm", data=body, content_type="application/json")
    assert response.status_code == 400 and response.json["error"]
