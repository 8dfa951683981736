"""The template and the workers that fork from it: start-up, replay and the work loop."""
