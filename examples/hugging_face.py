"""Adds a copy head to a BART or T5 model, fine-tunes it with Seq2SeqTrainer, saves it, reloads it and summarizes.

python examples/hugging_face.py google-t5/t5-small pairs.jsonl --out copying-t5 --prefix "summarize: "
python examples/hugging_face.py facebook/bart-large-cnn pairs.jsonl --out long-bart --radius 256 --source-tokens 4096
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from summ_ops import integrations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a directory")
    parser.add_argument("pairs", type=Path, help='JSON Lines with "source" and "target"; a tenth is held out')
    parser.add_argument("--out", required=True, help="the output directory")
    parser.add_argument("--prefix", default="", help="text to put before each source")
    parser.add_argument("--radius", type=int, help="for BART, the radius of the encoder's window")
    parser.add_argument("--source-tokens", type=int, default=1024, help="a longer source is truncated")
    parser.add_argument("--target-tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args()

    pairs = [json.loads(line) for line in args.pairs.read_bytes().splitlines() if line.strip()]
    if len(pairs) < 2:
        parser.error(f"{args.pairs} needs a row to train on and a row to hold out")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model)
    integrations.add_copy_head(model)
    integrations.use_fused_loss(model, label_smoothing=0.1)
    if args.radius is not None:
        tokenizer.model_max_length = max(args.source_tokens, model.config.max_position_embeddings)
        integrations.use_window_attention(model, args.radius, max_positions=tokenizer.model_max_length)

    rows = [
        dict(
            tokenizer(args.prefix + pair["source"], truncation=True, max_length=args.source_tokens),
            labels=tokenizer(text_target=pair["target"], truncation=True, max_length=args.target_tokens).input_ids,
        )
        for pair in pairs
    ]
    validation_count = max(len(rows) // 10, 1)
    trainer = Seq2SeqTrainer(
        model,
        Seq2SeqTrainingArguments(
            args.out,
            max_steps=args.steps,
            learning_rate=args.learning_rate,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=4,
            dataloader_pin_memory=torch.cuda.is_available(),
            save_strategy="no",
        ),
        data_collator=DataCollatorForSeq2Seq(tokenizer, model),
        train_dataset=rows[validation_count:],
        eval_dataset=rows[:validation_count],
        processing_class=tokenizer,
    )
    print(f"held-out loss before: {trainer.evaluate()['eval_loss']:.3f}")
    trainer.train()
    print(f"held-out loss after: {trainer.evaluate()['eval_loss']:.3f}")
    trainer.save_model()

    model, tokenizer = integrations.from_pretrained(args.out), AutoTokenizer.from_pretrained(args.out)
    ids = model.generate(torch.tensor([rows[0]["input_ids"]]), num_beams=4, max_length=args.target_tokens)
    print("summary:", tokenizer.decode(ids[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
