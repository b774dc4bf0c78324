"""What our folders get beside their graphs, so that serving libraries load them as they are."""
