"""The logger for what a user should know but that stops nothing. Commands print its warnings."""

import logging

notices = logging.getLogger("tilewright")
