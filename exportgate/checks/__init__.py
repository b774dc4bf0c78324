"""What the suites call. Each check asks for answers, has them judged, and fails with the judge's words."""
