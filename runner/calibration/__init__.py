"""Fits the estimator's constants to a user's measured runs."""
