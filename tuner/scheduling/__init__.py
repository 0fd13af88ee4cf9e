"""Decides which task gets the next trials, and sends them to be measured."""
