"""Turns conversations and texts into the tokens that a decoder learns."""
