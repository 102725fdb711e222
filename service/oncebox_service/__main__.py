from oncebox_service.cli import main

main()
