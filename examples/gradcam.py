"""Grad-CAM on a ResNet-50: which part of the photo speaks for the top class?"""

import torch
from common import DEVICE, save
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from transformers import AutoModelForImageClassification

import accessmix as am

model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(DEVICE).eval()
photo = load_sample_image("china.jpg")  # By danielbuechele, CC BY 2.0.
mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's.
pixels = ((torch.tensor(photo) / 255 - mean) / std).permute(2, 0, 1)[None].to(DEVICE)

site = "resnet.encoder.stages.3"
with am.capture(model, site, grad=True, detach=True) as run:
    logits = model(pixels).logits[0]
logits.max().backward()
cam = (run.grad[site].mean((2, 3), keepdim=True) * run[site]).sum(1).relu()[0]

label = model.config.id2label[int(logits.argmax())]
row, column = torch.unravel_index(cam.argmax(), cam.shape)
print(f"{label}: strongest at {column / cam.shape[1]:.0%} across, {row / cam.shape[0]:.0%} down")
figure = Figure((9, 3.4), layout="constrained")
for axes in figure.subplots(1, 2):
    axes.imshow(photo)
    axes.set_axis_off()
extent = (0, photo.shape[1], photo.shape[0], 0)
axes.imshow(cam.cpu(), cmap="inferno", alpha=0.6, extent=extent, interpolation="bicubic")
axes.set_title(label)
save(figure, "gradcam.png")
