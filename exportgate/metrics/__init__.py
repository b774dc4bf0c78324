"""Answers, and how far one is from another. No limit is known here."""
