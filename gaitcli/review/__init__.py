"""The review page: a Flask application for the pending events, the history, the gallery and the cameras."""
