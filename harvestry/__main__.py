from harvestry.cli import main

main()
