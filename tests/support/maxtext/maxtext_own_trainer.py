"""A user's own script, as in the manual. It prints the loader's events."""

if __name__ == "__main__":
    from absl import app
    from maxtext.trainers.pre_train import train

    from resilient_loader.maxtext import install

    install(on_event=lambda event: print(f"event {type(event).__name__}", flush=True))
    app.run(train.main)
