"""Continuous identification on several live sources, and delivery of the resulting events."""
