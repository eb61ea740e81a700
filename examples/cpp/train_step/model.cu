#include <random>

#include "framework.h"
#include "model.h"

namespace {

std::vector<float> random_values(int size, int seed) {
  std::mt19937 engine(seed);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(size);
  for (float& value : values) value = uniform(engine);
  return values;
}

__host__ __device__ float error_of(const float* weights, const float* sample, int output) {
  float error = -sample[kInputs - 1 - output % kInputs];
  for (int i = 0; i < kInputs; ++i) error += weights[output * kInputs + i] * sample[i];
  return error;
}

__global__ void backward_kernel(const float* weights, const float* batch, float* gradient,
                                float* loss) {
  const int output = blockIdx.x;
  const int input = threadIdx.x;
  float slope = 0;
  float squares = 0;
  for (int s = 0; s < kBatch; ++s) {
    const float error = error_of(weights, batch + s * kInputs, output);
    slope += error * batch[s * kInputs + input];
    squares += error * error;
  }
  gradient[output * kInputs + input] = slope / kBatch;
  if (input == 0) atomicAdd(loss, squares / (2 * kBatch));
}

__global__ void descend_kernel(float* weights, const float* gradient, int size) {
  for (int i = threadIdx.x; i < size; i += blockDim.x) weights[i] -= kLearningRate * gradient[i];
}

}  // namespace

std::vector<float> initial_weights() { return random_values(kWeights, 0); }
std::vector<float> batch_of(int rank) { return random_values(kBatch * kInputs, rank + 1); }

void backward(const float* weights, const float* batch, float* gradient, float* loss,
              cudaStream_t stream) {
  check(cudaMemsetAsync(loss, 0, sizeof(float), stream));
  backward_kernel<<<kOutputs, kInputs, 0, stream>>>(weights, batch, gradient, loss);
  check(cudaGetLastError());
}

void descend(float* weights, const float* gradient, int size, cudaStream_t stream) {
  descend_kernel<<<1, 256, 0, stream>>>(weights, gradient, size);
  check(cudaGetLastError());
}

std::vector<float> train_unsharded(int ranks, int steps) {
  std::vector<float> weights = initial_weights();
  for (int step = 0; step < steps; ++step) {
    const std::vector<float> before = weights;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<float> batch = batch_of(rank);
      for (int s = 0; s < kBatch; ++s) {
        const float* sample = &batch[s * kInputs];
        for (int w = 0; w < kWeights; ++w) {
          const float error = error_of(before.data(), sample, w / kInputs);
          weights[w] -= kLearningRate * error * sample[w % kInputs] / (kBatch * ranks);
        }
      }
    }
  }
  return weights;
}
