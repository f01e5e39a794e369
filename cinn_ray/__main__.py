from cinn_ray.cli.main import main

main()
