from bisect_trt.cli import main

main()
