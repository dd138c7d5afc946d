"""Messages and services, generated from proto/ by scripts/generate_stubs.py."""

from google.protobuf.descriptor_pool import DescriptorPool

# tritonclient and KServe put the proto package `inference` into protobuf's default pool, which
# refuses a second copy. With a pool of our own, one process can import them and us.
POOL = DescriptorPool()
