"""`python -m resilient_loader.maxtext CONFIG.yml key=value ... --loader.NAME=VALUE ...`."""

import sys


def main() -> None:
    from absl import app

    from resilient_loader import ConfigError
    from resilient_loader.adoption.options import from_command_line
    from resilient_loader.maxtext import _options, _versions, install

    try:
        options, arguments = from_command_line(sys.argv[1:], _options.REFUSALS)
        # First of all MaxText's modules, as it loads native libraries in the order that they need.
        train = _versions.find("trainers.pre_train.train")
        install(**options)
    except ConfigError as error:
        sys.exit(f"resilient_loader: {error}")
    sys.argv[:] = [train.__file__, *arguments]  # MaxText picks a default config by the first
    app.run(train.main)


if __name__ == "__main__":
    main()
