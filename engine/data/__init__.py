"""Stores of labelled images, and the ways into and out of them."""
