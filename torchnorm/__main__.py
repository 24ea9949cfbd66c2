from torchnorm.cli import main

main()
