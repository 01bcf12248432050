"""Assembles the Flask application."""

import mimetypes
from collections.abc import Collection

from flask import Flask, render_template, request
from flask.typing import ResponseReturnValue
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException

from gaitcli.api.enrolment_checks import SomebodyElse
from gaitcli.api.gait import Gait
from gaitcli.errors import GaitError
from gaitcli.review import actions, formatting, images, pages
from gaitcli.review.backend import Backend
from gaitcli.review.cameras import Cameras
from gaitcli.review.login import PasswordLogin
from gaitcli.review.security import install_guards


def create_app(
    gait: Gait, cameras: Cameras | None = None, password: str | None = None, host_names: Collection[str] = ()
) -> Flask:
    """Return the review page as a WSGI application.

    Args:
        gait: The gallery and the model. No other code may use this object meanwhile.
        cameras: The sources of this process, or None to show only the status of other processes.
        password: The password of the login, or None for no login.
        host_names: The names to accept in the Host header, in addition to loopback.
    """
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may map it to text/plain
    app = Flask(__name__)
    app.extensions["gait"] = Backend(gait, cameras)
    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.filters.update(formatting.FILTERS)
    app.jinja_env.globals["has_login"] = password is not None
    install_guards(app, host_names, has_login=password is not None)
    if password is not None:
        PasswordLogin(app, password)
    for module in (pages, images, actions):
        app.register_blueprint(module.blueprint)
    for error_type in (HTTPException, GaitError, ValidationError):
        app.register_error_handler(error_type, _create_error_response)
    return app


def _create_error_response(error: Exception) -> ResponseReturnValue:
    if isinstance(error, SomebodyElse):
        name, other_name = map(formatting.isolate_text, (error.name, error.other_name))
        message = f"This walk matches {other_name} and not {name}, so it was not enrolled."
        return {"error": message, "can_force": True}, 409
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        message, status = f"{'.'.join(map(str, problem['loc'])) or 'request'}: {problem['msg']}", 400
    elif isinstance(error, HTTPException):
        message, status = error.description or error.name, error.code or 500
    else:
        message, status = formatting.format_sentence(str(error)), 400
    if request.blueprint == actions.blueprint.name:
        return {"error": message}, status
    return render_template("error.html", message=message), status
