#pragma once

#include "shardmesh/quantize/arithmetic.h"
#include "shardmesh/quantize/format.h"

namespace shardmesh::quantize {

Rule rule_of(const QuantizedFormat& format);

}  // namespace shardmesh::quantize
