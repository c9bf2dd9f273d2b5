import own_kernels


def launch(rows, ends, **options):
    return own_kernels.scan(rows, ends, **options)  # error: own-rows
