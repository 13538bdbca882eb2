"""Fine-tunes a pretrained encoder from Hugging Face, with its body pulled toward the pretrained weights.

It needs `pip install transformers`, and downloads 90 MB on first use.
"""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torchprior

NAME = "sentence-transformers/all-MiniLM-L6-v2"
GOOD = ["wonderful", "a delight", "superb", "moving", "great fun", "brilliant"]
BAD = ["dreadful", "a bore", "awful", "tedious", "a mess", "painful"]
tokenizer = AutoTokenizer.from_pretrained(NAME)


def reviews(sentence):
    batch = tokenizer([sentence.format(word) for word in GOOD + BAD], padding=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor([1] * len(GOOD) + [0] * len(BAD))}


def fine_tune(strength):
    """Return how far the body has moved, and the accuracy on new sentences."""
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).train()
    optimizer = torch.optim.Adam(
        [{"params": model.bert.parameters(), "lr": 5e-5}, {"params": model.classifier.parameters()}], lr=1e-2
    )
    prior = torchprior.GaussianPrior(strength=strength, loc=model.state_dict())
    torchprior.attach(model, prior, on=model.bert).bind(optimizer)
    for _ in range(15):
        optimizer.zero_grad()
        model(**reviews("The film was {}.")).loss.backward()
        optimizer.step()
    with torch.no_grad():
        moved = sum((w - prior.loc[name]).square().sum() for name, w in model.bert.named_parameters("bert"))
        test = reviews("I found this book {}.")
        return moved.sqrt().item(), (model.eval()(**test).logits.argmax(1) == test["labels"]).float().mean().item()


results = {strength: fine_tune(strength) for strength in (0.0, 10.0)}
for strength, (moved, accuracy) in results.items():
    print(f"strength {strength:>4}: the body moved {moved:.2f} from its pretrained weights, accuracy {accuracy:.0%}")
