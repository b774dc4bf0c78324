"""What an exporter is, and the steps that exporters share."""
