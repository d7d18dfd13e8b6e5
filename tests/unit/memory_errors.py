"""Out-of-memory messages in the formats of XLA's TPU backend, with figures of our own."""

HBM = """\
Bad StatusOr access: RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. \
Used 24.50G of 15.50G hbm. Exceeded hbm capacity by 9.00G.

Total hbm usage >= 25.00G:
    reserved        512.00M
    program          21.50G
    arguments         3.00G

Output size 3.00G; shares 3.00G with arguments.

Program hbm requirement 21.50G:
    reserved           8.0K
    HLO temp         21.49G (61.0% utilization: Unpadded (13.10G) Padded (21.49G), 0.1% fragmentation (20.00M))

  Largest program allocations in hbm:

  1. Size: 8.00G
     Operator: op_type="aten__permute" op_name="aten__permute"
     Shape: f32[64,512,512,4]{3,2,1,0:T(8,128)}
     Unpadded size: 256.00M
     Extra memory due to padding: 7.75G (32.0x expansion)
     XLA label: copy.71 = copy(fusion.9)
     Allocation type: HLO temp
     ==========================

  2. Size: 2.00G
     Shape: bf16[64,16,1024,1024]{2,3,1,0:T(8,128)(2,1)}
     Unpadded size: 2.00G
     XLA label: %fusion.12 = bf16[64,16,1024,1024]{2,3,1,0:T(8,128)(2,1)} fusion(%p0.3), kind=kOutput
     Allocation type: HLO temp
     ==========================
"""
HBM_HEADLINE = HBM.partition("\n")[0]
VMEM = """\
RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space vmem. Used 40.25M of 16.00M \
vmem. Exceeded vmem capacity by 24.25M.

Program vmem requirement 40.25M:
    scoped           40.25M

  Largest program allocations in vmem:

  1. Size: 32.00M
     Shape: f32[65536,3]{1,0}
     Unpadded size: 768.0K
     Extra memory due to padding: 31.25M (42.7x expansion)
     XLA label: reduce-window.2 = reduce-window(fusion.5, constant.1)
     Allocation type: scoped
     ==========================
"""
SCOPED = (
    "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem while allocating on stack for %attention.3 = "
    "bf16[4,2048,128]{2,1,0:T(8,128)(2,1)} custom-call(%q, %k, %v). Scoped allocation with size 20.50M and limit "
    "16.00M exceeded scoped vmem limit by 4.50M."
)
LOADING = (
    "RESOURCE_EXHAUSTED: Error loading program: Attempting to reserve 5.25G at the bottom of memory. That was not "
    "possible. There are 6.00G free, 0B reserved, and 2.50G reservable."
)
ALLOCATING = (
    "RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 96.00M. That was not possible. "
    "There are 41.50M free.; (0x0x0_HBM0)"
)
