# The network of features=embedding, or else EdgeFace.
name: embedding
_target_: pipeline.EmbeddingFeatures
model: ${oc.select:features.model,edgeface}
input_mean: ${oc.select:features.input_mean,127.5}
input_std: ${oc.select:features.input_std,127.5}
channel_order: ${oc.select:features.channel_order,rgb}
