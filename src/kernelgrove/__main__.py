from kernelgrove.app.cli import main

main()
