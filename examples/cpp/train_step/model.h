#pragma once

// A linear layer that learns by least squares to map each sample x to x reversed and repeated.

#include <cuda_runtime.h>

#include <vector>

inline constexpr int kOutputs = 61;  // A prime, so shards are uneven.
inline constexpr int kInputs = 32;
inline constexpr int kWeights = kOutputs * kInputs;
inline constexpr int kBatch = 16;  // Samples on each rank.
inline constexpr float kLearningRate = 0.5F;

std::vector<float> initial_weights();
std::vector<float> batch_of(int rank);

/// Queues the work that finds the gradient and the loss, both averaged over `batch`.
void backward(const float* weights, const float* batch, float* gradient, float* loss,
              cudaStream_t stream);
/// Queues one step of gradient descent on `size` weights.
void descend(float* weights, const float* gradient, int size, cudaStream_t stream);

/// The weights after the same training on the CPU, with all ranks' batches and no sharding.
std::vector<float> train_unsharded(int ranks, int steps);
