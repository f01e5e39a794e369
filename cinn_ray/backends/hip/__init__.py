"""AMD's GPUs and Hygon's DCUs."""
